data: triples.tsv
model: {encoder: attention, width: 8, initial: 0.2}
attention: {reserved: 0.3, k: 2, neighbours: 3}
sampling: {batch: 16, group: 4, negatives: 5}
train: {steps: 20, validations: 2}
checkpoint: {every_steps: 9}
optimiser: {rule: adam, rate: 0.003}
runtime: {device: cpu, dtype: float64}
