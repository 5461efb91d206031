"""What a training job computes. A table's way from its file to a prediction:

1. Read      `sources` opens it. `records` picks its features and patients, by `levels`
             and `holdout`.
2. Prepare   `table_study` asks and `table_site` answers, in `messages`. `preparation` sends
             `probes`, and `summaries_exact` or `summaries_noised` reads their sums into a `schema`.
3. Train     `table_learner` steps a `network` by `sgd`: within the `budget` under DP, and otherwise
             as `fitting` chooses. `collinear` helps both. `evaluation` sums held-out `metrics`.
4. Predict   `model` stores the schema and the weights, and `predictions` applies them to a table.

`cohort`, `panel` and `polygenic` add genotypes to that path. `scoring` and `comparison` need all
the tables in one place. `custom` runs a user's own trainer instead, through `fedq.adapters`.
"""
