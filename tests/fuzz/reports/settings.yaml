train:
  rate: 0.25
  layers: &id001
  - 4
  - 8
  name: 'no'
again: *id001
note: 'two

  lines'
