vars:
  - more.json
  - folder: out
stages:
  prepare:
    desc: Counts.
    cmd:
      - mkdir -p ${folder} && cd ${folder}
      - seq ${rows} > ${folder}/rows
    outs:
      - ${folder}/rows
  train:
    matrix:
      depth: ${depths}
      rate: [0.1, 0.5]
    cmd: >-
      echo '{"score": ${item.depth}, "rate": ${item.rate}}' > out/${key}.json
    deps: [out/rows]
    metrics:
      - out/${key}.json:
          cache: false
  site:
    foreach: ${sites}
    do:
      cmd: echo ${key} ${item.factor} ${scale} ${depths[1]} > out/${key}
      deps: [out/rows]
      outs:
        - out/${key}
  pair:
    foreach:
      - {left: a, right: b}
      - {left: c, right: d}
    do:
      cmd: echo ${item.right} '{{braces}}' '\${kept}' > out/${item.left}
      deps: [out/rows]
      outs:
        - out/${item.left}
  flags:
    cmd: printf '<%s>' ${options} ${words} "${title}" > out/flags
    deps: [out/rows]
    outs:
      - out/flags:
          remote: store
  inner:
    wdir: sub
    cmd: cat params.yaml > ../out/inner; echo ${rows} >> ../out/inner
    deps: [../out/rows]
    params: [own]
    outs: [../out/inner]
  kept:
    cmd: echo new > kept
    outs: [kept]
    frozen: true
plots:
  - out/rows
