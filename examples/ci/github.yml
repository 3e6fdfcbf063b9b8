# Copy to .github/workflows/stagelog.yml. It needs no secret, so it also runs for pull requests from forks.
# Set the variables STAGELOG_GIT (where stagelog's source is) and LEDGER_URL, and commit founder.key and snapshots/.
name: stagelog
on: [push, pull_request]
permissions:
  contents: read

env:
  STAGELOG_GIT: ${{ vars.STAGELOG_GIT }}
  LEDGER_URL: ${{ vars.LEDGER_URL }}

jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Install stagelog
        run: cargo install --locked --git "$STAGELOG_GIT" stagelog
      - name: Verify the published ledger
        run: stagelog verify "$LEDGER_URL" --trust founder.key --junit junit/verify.xml --summary "$GITHUB_STEP_SUMMARY"
      - name: Replay what changed since the snapshot
        run: >-
          stagelog replay --from "$LEDGER_URL" --trust founder.key --allow-commands
          --changed-since snapshots --accept-no-gpu --allow-empty
          --junit junit/replay.xml --summary "$GITHUB_STEP_SUMMARY"
      - name: Run the pipeline, and compare it with the snapshot
        run: stagelog run && stagelog snapshot check --junit junit/snapshot.xml --summary "$GITHUB_STEP_SUMMARY"
      - name: Write the report
        if: ${{ !cancelled() }}
        run: stagelog report "$LEDGER_URL" --trust founder.key --output report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: stagelog
          path: |
            junit
            report.html
