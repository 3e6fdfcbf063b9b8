# Copy to .github/workflows/stagelog.yml, fill in the two addresses under `env`, and commit founder.key and snapshots/.
# A pull request from a fork gets neither the repository's secrets nor its variables, so this uses none.
name: stagelog
on: [push, pull_request]
permissions:
  contents: read

env:
  STAGELOG_GIT: https://git.example/stagelog.git
  LEDGER_URL: https://ledger.example/pumps

jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Install stagelog
        run: cargo install --locked --git "$STAGELOG_GIT" stagelog
      - name: Verify the published ledger
        run: stagelog verify "$LEDGER_URL" --trust founder.key --junit junit/verify.xml --summary "$GITHUB_STEP_SUMMARY"
      - name: Replay it
        run: >-
          stagelog replay --from "$LEDGER_URL" --trust founder.key --allow-commands --accept-no-gpu
          --junit junit/published.xml --summary "$GITHUB_STEP_SUMMARY"
      - name: Run this commit's pipeline, and compare it with its snapshot
        run: stagelog run && stagelog snapshot check --junit junit/snapshot.xml --summary "$GITHUB_STEP_SUMMARY"
      - name: Replay what the pull request changes
        if: github.event_name == 'pull_request'
        run: |
          git fetch --depth 1 origin "$GITHUB_BASE_REF"
          git archive FETCH_HEAD snapshots | tar -x -C "$RUNNER_TEMP"
          stagelog replay --changed-since "$RUNNER_TEMP/snapshots" --allow-empty \
            --junit junit/changed.xml --summary "$GITHUB_STEP_SUMMARY"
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
