"""What a block drafter's sequential head makes of the previous token: a low-rank table of what follows each."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speculator.drafters.layers.copying import FITTED_TOKENS, regression
from speculator.drafters.layers.embeddings import centred
from speculator.drafters.layers.whitening import CHUNK_ROWS, whitening

USUAL_RANK = 256
# Most rows get a gradient in few steps, so each of those must count for more than a matrix's.
GAIN = 8.0
# The slots say much of the same, so the table starts at this share of what it would say alone.
SHARE = 0.3


def usual_rank(width: int) -> int:
    """A power of two, for the engines' kernels."""
    return min(USUAL_RANK, 1 << max(width // 4, 1).bit_length() - 1)


class Codebook(nn.Embedding):
    def __init__(self, tokens: int, rank: int, gain: float = 1.0) -> None:
        super().__init__(tokens, rank)
        self.gain = gain

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * self.gain

    @torch.no_grad()
    def fit(self, embedding: Tensor, head: Tensor, tokens: Tensor, final: Tensor) -> Tensor:
        """Give each token the few numbers that say most of the next one's logits, by reduced-rank regression.

        `final` are the base model's states at these `tokens`. Returns the [width, rank] map from a row to such a state.
        """

        def normed(rows: Tensor) -> Tensor:
            return F.rms_norm(rows.float(), rows.shape[1:])

        code, final = whitening(normed(embedding[:FITTED_TOKENS])), final.float()
        to_state = regression(normed(embedding[tokens]) @ code, final - final.mean(dim=0))
        logits = centred(head[:FITTED_TOKENS], 1).float() @ to_state
        axes = torch.linalg.eigh(logits.T @ logits).eigenvectors[:, -self.embedding_dim :]
        reading = code @ axes / self.gain
        for rows, own in zip(embedding.split(CHUNK_ROWS), self.weight.split(CHUNK_ROWS)):
            own[:, : axes.shape[1]] = normed(rows) @ reading
        return F.pad(SHARE * to_state @ axes, (0, self.embedding_dim - axes.shape[1]))

    @torch.no_grad()
    def multiplied_out(self) -> Tensor:
        return self.weight * self.gain
