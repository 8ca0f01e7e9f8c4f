# Lettered questions through the chat template, as an assistant meets them. `llmcal compare` is exact on it.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
task: arc_easy
style: letter
chat: true
limit: 200
out: runs/chat
