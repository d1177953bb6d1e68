# One day's stages. `morrow run` records their inputs in run.yaml, sources.json and inputs/, then runs them.
stages:
  ingest:
    desc: Parse the source files.
    cmd: sh stage.sh ingest
    deps: [sources.json]
    params: [events, run.yaml: [date, code]]
    outs: [data/staged]

  validate:
    desc: Validate the day with Great Expectations, then add it to the log.
    cmd: sh stage.sh validate
    deps: [data/staged]
    params: [checks, run.yaml: [date, code]]
    outs:
      - data/log: {persist: true}
      - data/delivered: {persist: true}
      - metrics/checks.json: {cache: false}

  features:
    desc: Compute the daily aggregates of each new or changed day.
    cmd: sh stage.sh features
    deps: [data/log]
    params: [features, run.yaml: [date, code]]
    outs:
      - data/totals: {persist: true}

  policy:
    desc: Train the REINFORCE policy, warm-started from the parent version's.
    cmd: sh stage.sh policy
    deps: [data/log, inputs]
    params: [seed, policy, objectives.training_days, objectives.min_impression_coverage, run.yaml: [date, code]]
    outs: [models/policy]

  objectives:
    desc: Fit the boosted trees of each objective.
    cmd: sh stage.sh objectives
    deps: [data/log, data/totals, models/policy, plugins]
    params: [seed, plugins, features, objectives, ranking.candidates, run.yaml: [date, code]]
    outs: [models/objectives]

  weights:
    desc: Solve for the objectives' weights.
    cmd: sh stage.sh weights
    deps: [data/log, models/objectives]
    params: [ranking, run.yaml: [date, code]]
    outs: [models/weights]

  evaluate:
    desc: Evaluate the challenger, the champion and the baselines on the holdout day.
    cmd: sh stage.sh evaluate
    deps: [data/log, data/totals, models/policy, models/objectives, models/weights, inputs]
    params: [seed, gate, run.yaml: [date, code]]
    outs: [evidence]
    metrics:
      - metrics/metrics.json: {cache: false}

  gate:
    desc: Run the gate's checks and write the verdict.
    cmd: sh stage.sh gate
    deps: [evidence, inputs, models/objectives]
    params: [gate, run.yaml: [code]]
    outs:
      - metrics/gate.json: {cache: false}
