about: The likeliest ending of a scene (Zellers et al. 2019)
dataset: Rowan/hellaswag
split: validation
shots_split: train
question: "{{ activity_label }}: {{ ctx_a }} {{ ctx_b.capitalize() }}"
options: endings
answer: label
answer_format: index0
cleaner: hellaswag
style: cloze
cloze_prompt: "{{ question }}"
