# An EAGLE-3 drafter for Llama 3.1 8B, on one node of 8 GPUs. Sized on meta tensors: this has never run on a GPU.
#   speculator plan --config configs/llama3.1-8b.yaml --data_path DATA --world_size 8
#   sbatch scripts/one_node.sbatch --config configs/llama3.1-8b.yaml --data_path DATA --ckpt_save_path RUN
model_path: meta-llama/Llama-3.1-8B-Instruct
device: cuda
# The model fits on each GPU, and whole copies generate stage 2's text with no traffic.
sharding_strategy: ddp
low_cpu_fsdp: true

drafter: eagle3
n_speculator_heads: 5
draft_vocab_size: 32000

recipe: tuned
seq_length: 2048
batch_size: 4
global_batch_size: 64
num_steps: 12000
stage2_start_step: 11000
stage2_batch_size: 64
stage2_prompt_length: 64
stage2_seq_length: 256
validation_share: 0.001

report_interval: 20
checkpoint_interval: 1000
checkpoint_memory_interval: 100
