data: graph
evaluation:
  relations:
  - sibling
  - child
  - parent
evidence:
  hold_back: 200
model:
  encoder: attention
  width: 8
runtime:
  device: cpu
sampling:
  batch: 64
  group: 4
  negatives: 8
train:
  steps: 24
  validations: 2
