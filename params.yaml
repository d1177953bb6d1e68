# Seeds everything that is random.
seed: 0

# Python files in the workspace's plugins directory that add components, such as [margin.py].
plugins: []

# Where the log is and how to read it.
events:
  # The event log: a file, a directory or a glob, local or s3://.
  path: ''
  # Role: column name. A column named like a role needs no entry; "" switches a role off.
  columns: {}
  # Further columns of the log to use as features.
  extra: []
  # What the values of the event column mean, beyond the usual words.
  event_values: {}
  # User ids that stand for guests. Their rows count as anonymous.
  anonymous_user_ids: []
  # The zone in which days are cut, such as America/New_York.
  timezone: UTC
  # The zone of times with no offset. Default: `timezone`.
  source_timezone: null
  # day-first, month-first, or a strftime pattern such as %d/%m/%Y %H:%M. Default: detected.
  timestamp_format: null
  # The decimal separator of text files. Default: detected.
  decimal: null
  # The field separator of text files. Default: detected.
  separator: null
  # The encoding of text files. Default: detected.
  encoding: null
  # Drop the history that the source files no longer hold. By default it is kept.
  mirror: false
  # The items table.
  items: null
  # Role: column name, for the items table.
  item_columns: {}
  # Further columns of the items table to use as features.
  item_extra: []
  # A table of users.
  users: null
  # The columns of the users table to use as features.
  user_extra: []
  # Name: path of your own feature tables, each with user_id or item_id, date, and features.
  tables: {}
  # The address of S3-compatible storage other than Amazon's.
  s3_endpoint: null

# What a new day must satisfy.
checks:
  # The minimum number of days, from the first event to the run's day, to train on.
  min_days: 14
  # The minimum number of order lines of known users to train on.
  min_orders: 1000
  # The share of a file's or a day's rows that may be unreadable.
  max_unreadable: 0.01
  # The minimum volume, as a share of that weekday's median.
  min_volume: 0.15
  # The maximum volume, as a multiple of that weekday's median.
  max_volume: 8.0
  # The factor by which the median line's value may differ from recent days'.
  max_value_shift: 10.0
  # How far the share of near-duplicate rows may rise above recent days'.
  max_duplicates: 0.25
  # How far one item's share of the order lines may rise above recent days' top item.
  max_item_share: 0.25
  # Day: the reason why it is accepted although a check fails.
  accepted: {}
  # Day: a hash of the column mapping and the rows that were accepted. `--accept` writes it.
  accepted_inputs: {}

# Features.
features:
  # Days without any order after which a buyer has churned.
  churn_days: 28
  # Size of the matrix-factorisation embeddings.
  dimensions: 32

# The REINFORCE policy that supplies candidates.
policy:
  # Weight of the entropy bonus. 0 switches it off.
  entropy: 0.0
  # Factor on the return of a surprising order. 1 switches it off.
  boost: 4.0
  # Tell the policy's state which earlier orders were surprising.
  actionable: true
  # What must be new for an order to surprise.
  surprise: topic
  # Days of orders that a surprise is measured against.
  surprise_days: 7
  # Number of topics. Empty: scaled to the catalogue.
  topics: null
  # Add the repeat term, on how often and how lately the user ordered an item.
  repeat: true
  # Add the trend term, on the item's recent popularity.
  trend: true
  # What a reward is worth for each day that it lies ahead.
  discount: 0.3
  # K of the top-K off-policy correction.
  top_k: 16
  # Largest importance weight. The default is e cubed.
  cap: 20.085537
  # Maximum days with orders that the state reads for one user.
  history: 500
  # Size of the state and the embeddings.
  dimensions: 32
  # Users that an item needs to get an embedding of its own.
  min_users: 5
  # Maximum embedded items; those with most users are kept.
  max_items: 10000000
  # Items sampled to estimate the softmax's normaliser.
  negatives: 512
  # Passes over the history in a fit from scratch.
  epochs: 1.0
  # Peak step size.
  learning_rate: 0.01
  # Days after which the policy is fitted from scratch again.
  cold_every_days: 28
  # Embeddings from which retrieval is approximate.
  index_from: 200000
  # Where to train. auto: CUDA when present.
  device: auto
  # Processes that train together. With CUDA, each takes a GPU.
  processes: 1

# The boosted trees.
objectives:
  # Days of labelled rows that the trees are fitted on.
  training_days: 29
  # A buyer is retained by another order within these days.
  retention_days: 28
  # The share of those days' orders that logged impressions must have led to, for training to use them. Below it,
  # conversion and the policy are trained on all orders.
  min_impression_coverage: 0.9
  # Maximum training rows per objective; more are sampled.
  max_rows: 500000
  # Maximum trees per objective; early stopping may use fewer.
  trees: 200
  # Shrinkage of each tree.
  learning_rate: 0.1
  # Maximum depth of a tree.
  depth: 8
  # Maximum leaves in a tree.
  leaves: 31

# How predictions become lists and pages.
ranking:
  # Share of conversion to give up for the other objectives; 0 gives up none.
  conversion_budget: 0.01
  # Each objective's share of the budget, such as {basket_value: 2, retention: 1}; empty: equal.
  priorities: {}
  # Fixed weights, used instead of solving for the budget.
  weights: null
  # Drop items whose conversion is under this share of the user's best item's.
  conversion_floor: 0.0
  # The best K' items lead each list; the rest are sampled.
  greedy: 45
  # The carousels that a page may show.
  rows:
  - name: order_again
    kind: order_again
    category: null
  - name: popular
    kind: popular
    category: null
  - name: new
    kind: new
    category: null
  - name: category
    kind: category
    category: null
  candidates:
    # Candidates from the user's own orders.
    own: 200
    # Candidates from the policy that the user never ordered.
    policy: 100
    # Candidates that buyers of the user's items also order.
    similar: 60
    # Candidates from recent popularity.
    popular: 60
    # Candidates from the items that appeared in the last 14 days.
    new: 10

# What a version must show; null switches a guardrail off.
gate:
  # One-sided confidence of each check.
  confidence: 0.95
  # Conversion AUC must be shown to be no further than this below the champion's.
  conversion_margin: 0.01
  # The lower bound of conversion AUC must be above this.
  min_auc: 0.5
  # mAP@50 of the served lists must be above this.
  min_map: 0.0005
  # Conversion AUC may be this far below the popular and own-history baselines'.
  baseline_auc: 0.01
  # Share by which mAP@50 may be below the same baselines'.
  baseline_lists: 0.15
  # Conversion AUC without positions may be this far below the champion's.
  served_auc: 0.015
  # AUC within requests may be this far below the champion's.
  request_auc: 0.02
  # Share by which predicted orders may exceed real ones, or the reverse.
  calibration: 0.25
  # Share by which log loss may exceed the champion's.
  log_loss: 0.02
  # Retention AUC may be this far below the champion's.
  retention: 0.02
  # Service-quality AUC may be this far below the champion's.
  service_quality: 0.02
  # Share by which the basket-value error may exceed the champion's.
  basket_value: 0.05
  # Share by which mAP@50 may be below the champion's.
  list_accuracy: 0.05
  # Share by which conversion AUC may be below its mean of the last 21 days.
  trailing_auc: 0.01
  # Share by which the lists' serendipity may be below the champion's.
  serendipity: 0.2
  # Share by which the lists' diversity may be below the champion's.
  diversity: 0.1
  # Share by which the providers (or items) listed may be fewer than the champion's.
  exposure: 0.2
  # AUC for new users, a city or a device may be this far below the champion's.
  slices: 0.02
  # Share by which replayed conversion may be below the champion's.
  replay: 0.05
  # Largest difference between the packaged model's scores and the evaluated ones.
  package: 1.0e-06
  # Further share of mAP@50 that a significant gain in serendipity may cost.
  serendipity_trade: 0.1
  # AUC that the live champion may lose before it raises an alert.
  decay: 0.02
  # Maximum buyers whose candidates and lists are evaluated; a sample.
  max_users: 2000
  # Maximum impressions evaluated; whole users are sampled.
  max_impressions: 500000
  # Tolerances of plug-in checks by name; null disables one. Others use their own default.
  checks: {}

# Who makes a champion, and who is notified.
approval:
  # manual: a person approves each champion. auto: a version that passes is approved.
  mode: manual
  # A Slack-compatible URL, notified of versions to approve, rejections, invalid data, failures, decay and staleness.
  # Write $NAME, and keep the URL in that environment variable, out of git.
  webhook: null
  # More consecutive inconclusive days than this are reported; null never reports them.
  max_inconclusive_days: 2
  # A champion whose day is more days ago than this is reported as stale; null never reports it.
  max_champion_age_days: 14
  # Days between notifications of a condition that lasts.
  reminder_days: 7

# The nightly run.
schedule:
  # When `morrow schedule` runs the flow, in events.timezone.
  cron: 0 3 * * *
  # How long a scheduled run waits for yesterday's data.
  wait_hours: 6.0
  # How often it looks for that data meanwhile.
  poll_minutes: 5.0
  # Most missed days that get a run each; older ones are only ingested.
  catch_up_days: 31
  # Features whose as-of date is more days ago than this are reported as stale, and /health says degraded; null never
  # reports them.
  max_feature_age_days: 4
  # A Prefect API to use, such as http://prefect:4200/api. Empty: one inside the workspace.
  server: null
  # Send runs through a Prefect work pool of this type, with `morrow schedule` as its worker.
  pool: null
  # The containers of a Docker pool.
  docker:
    # The image of a run's container. It is never pulled.
    image: morrow:local
    # A Docker network to join, such as the stack's `morrow`.
    network: null
    # What to mount beside the workspace, each as /HOST:/CONTAINER[:ro].
    volumes: []

# The online feature store.
store:
  # Redis as HOST:PORT, with any password in $MORROW_REDIS_PASSWORD; empty: SQLite in the workspace.
  redis: null
  # Connect to Redis over TLS.
  redis_tls: false
  # The Feast project. Workspaces that share a Redis each need their own.
  project: morrow
  # Seconds to wait for Redis before it counts as down.
  timeout: 2.0
  # Users whose online features each run compares with offline ones.
  check_users: 100

# MLflow.
registry:
  # An MLflow server or database, such as http://mlflow:5000; $NAME reads the environment. Empty: SQLite in the
  # workspace.
  uri: null
  # The model's name in MLflow.
  model: morrow

# A remote copy of the history.
archive:
  # A DVC remote of this workspace's own, such as s3://bucket/morrow or a directory. Each run and decision is pushed
  # there, with its commit.
  remote: null
  # The address of its S3 storage. Default: events.s3_endpoint.
  s3_endpoint: null

# Other machines to work on.
cluster:
  # A Dask scheduler, such as tcp://dask:8786, for ingest, features and batch scoring. Empty: this machine's cores.
  scheduler: null
  # How many of its workers fit the trees. With 2 or more, LightGBM listens on every interface of each, without
  # authentication. Empty or 1: this machine fits them.
  tree_workers: null
  # How long to wait for the scheduler or for a worker.
  wait_seconds: 60.0

# The HTTP server.
serving:
  # Share of sessions ranked at random; MOHR used 0.03.
  random_share: 0.0
  # Log every response as impressions, for the next run to read.
  log_pages: true
  # How often the server looks for a new champion, day or experiment.
  refresh_seconds: 1.0

# Live experiments.
experiment:
  # False positive rate for one metric, however often the result is inspected.
  alpha: 0.05
  # First days of an experiment that are left out as novelty.
  skip_days: 3
  # Days before an experiment that the A/A check covers.
  before_days: 28
  # Keep some users on the last champion, and roll back a new one that clearly converts worse.
  auto_rollback: false
  # Share of users kept on the last champion for that test.
  holdback: 0.1
  # Days after its approval that a champion is tested for.
  holdback_days: 7
