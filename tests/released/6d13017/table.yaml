data: graph
evaluation:
  among_file: candidates.txt
  relations:
  - sibling
  - child
  - parent
  - grandparent
model:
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
