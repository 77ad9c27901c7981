# An MLP speculator for Llama 3.1 70B, on 8 nodes of 8 GPUs. Sized on meta tensors: this has never run on a GPU.
#   speculator plan --config configs/llama3.1-70b.yaml --data_path DATA --world_size 64
#   sbatch scripts/many_nodes.sbatch --config configs/llama3.1-70b.yaml --data_path DATA --ckpt_save_path RUN
model_path: meta-llama/Llama-3.1-70B-Instruct
device: cuda
# One copy on each node. fsdp would gather all the weights again for every token that stage 2 generates.
sharding_strategy: tp
tp_size: 8
low_cpu_fsdp: true

drafter: mlp
n_speculator_heads: 4
speculator_width: 8192
speculator_sharding: hybrid_zero2

recipe: tuned
seq_length: 4096
batch_size: 2
global_batch_size: 128
num_steps: 10000
stage2_start_step: 8000
stage2_batch_size: 32
stage2_prompt_length: 64
stage2_seq_length: 256
validation_share: 0.001

report_interval: 20
checkpoint_interval: 500
checkpoint_memory_interval: 50
