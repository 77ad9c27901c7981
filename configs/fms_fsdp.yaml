# The original fms-fsdp recipe, with the values of its sbatch script. Add --model_path and --data_path.
recipe: fms_fsdp
loss: ce
optimizer: adamw
depth_decay: 1
speculator_tables: random
draft_vocab_size: 0

drafter: mlp
n_speculator_heads: 3
speculator_width: 4096
speculator_tie_weights: true
speculator_scale_input: true

sharding_strategy: hsdp
seq_length: 4096
batch_size: 8
num_steps: 21000
stage2_start_step: 15000
stage2_batch_size: 96
stage2_prompt_length: 64
stage2_seq_length: 256
learning_rate: 1e-3
grad_clip_thresh: 1.0
seed: 42
report_interval: 10
checkpoint_interval: 3000
