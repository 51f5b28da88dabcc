# Finds out what a new torch or transformers breaks before users do.
name: Weekly

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: weekly

jobs:
  newest:
    name: Newest torch and transformers
    uses: ./.github/workflows/wheels.yml
    with:
      scope: weekly
