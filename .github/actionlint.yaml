paths:
  .github/workflows/*.yml:
    ignore:
      # GitHub documents `concurrency.queue`, which actionlint 1.7.12 does not know.
      - 'unexpected key "queue" for "concurrency" section'
