about: Search queries, answered in the model's own words (Kwiatkowski et al. 2019, Lee et al. 2019)
dataset: google-research-datasets/nq_open
config: nq_open
split: validation
shots_split: train
style: open
description: "Answer these questions:\n\n"
cloze_prompt: "Q: {{ question }}?\nA:"
shot_separator: "\n"
stops: ["\n", ".", ","]
grading: exact_without_articles
