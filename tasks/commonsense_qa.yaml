about: Everyday reasoning, five options (Talmor et al. 2019)
dataset: tau/commonsense_qa
split: validation
shots_split: train
question: "{{ question.strip() }}"
options: choices.text
answer: answerKey
answer_format: letter
