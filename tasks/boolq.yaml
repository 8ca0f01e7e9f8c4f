about: Yes or no questions on a passage (Clark et al. 2019)
dataset: aps/super_glue
config: boolq
split: validation
shots_split: train
question: "{{ passage }}\nQuestion: {{ question }}?"
options: ["no", "yes"]
answer: label
answer_format: index0
style: cloze
cloze_prompt: "{{ question }}\nAnswer:"
letter_prompt: "{{ question }}\n{{ options }}\nAnswer:"
