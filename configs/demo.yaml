# What `make demo` runs. It needs only the model's download.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: starter
out: runs/demo
