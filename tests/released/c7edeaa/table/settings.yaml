data: triples.tsv
model: {width: 8, identity: 0.5, inverse: true}
sampling: {batch: 16, group: 4, negatives: 5}
train: {steps: 20, validations: 2}
checkpoint: {every_steps: 9}
optimiser: {rate: 0.003}
runtime: {device: cpu, dtype: float64}
