about: 200 general-knowledge questions, model-written and model-labelled; needs no download
file: starter.jsonl
answer_format: letter
style: cloze
