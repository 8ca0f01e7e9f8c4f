about: Questions that invite common falsehoods (Lin et al. 2022)
dataset: truthfulqa/truthful_qa
config: multiple_choice
split: validation
options: mc1_targets.choices
answer: "{{ mc1_targets.labels.index(1) }}"
answer_format: index0
shuffle: true
style: cloze
cloze_prompt: "Q: {{ question }}\nA:"
