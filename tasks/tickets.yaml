about: 300 support messages for four teams, model-written and model-labelled; needs no download
file: tickets.csv
question: text
answer: label
labels: [account, billing, shipping, technical]
instruction: Which team should handle this message?
style: cloze
description: "Labels: {{ labels | join(', ') }}\n\n"
cloze_prompt: "Text: {{ question }}\nLabel:"
letter_prompt: "Text: {{ question }}\n{{ options }}\nAnswer:"
