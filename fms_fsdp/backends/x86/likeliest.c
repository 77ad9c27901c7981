/* The likeliest few of each row's logits, with their probabilities. */
#include "vectors.h"

/* `size` is a multiple of LANES, and at least `count`. */
struct ranking {
    const float *logits;
    const int64_t *names; /* the token that each logit stands for */
    int64_t *tokens;
    float *probabilities;
    int64_t rows, size, count;
};

static void rank_row(const struct ranking *call, const float *logits, int64_t *tokens, float *best)
{
    const int64_t last = call->count - 1;
    for (int64_t place = 0; place <= last; place++)
        best[place] = -__builtin_inff(), tokens[place] = call->names[place];
    for (int64_t start = 0; start < call->size; start += LANES) {
        if (!(largest_of(*(const floats *)(logits + start)) > best[last]))
            continue;
        for (int64_t at = start; at < start + LANES; at++)
            if (logits[at] > best[last]) {
                int64_t place = last;
                for (; place && logits[at] > best[place - 1]; place--)
                    best[place] = best[place - 1], tokens[place] = tokens[place - 1];
                best[place] = logits[at], tokens[place] = call->names[at];
            }
    }
    floats totals = {0};
    const float peak = best[0];
    for (int64_t start = 0; start < call->size; start += LANES)
        totals += exponential(*(const floats *)(logits + start) - peak);
    for (int64_t place = 0; place <= last; place++)
        best[place] = exponential(all(best[place] - peak))[0] / sum_of(totals);
}

void likeliest(const struct ranking *call)
{
    for (int64_t row = 0; row < call->rows; row++) {
        int64_t at = row * call->count;
        rank_row(call, call->logits + row * call->size, call->tokens + at, call->probabilities + at);
    }
}
