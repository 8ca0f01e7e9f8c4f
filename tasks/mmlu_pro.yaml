about: Harder exam questions, up to ten options (Wang et al. 2024)
dataset: TIGER-Lab/MMLU-Pro
shots_split: validation
options: "{{ options | map('trim') | list }}"
answer: answer_index
answer_format: index0
