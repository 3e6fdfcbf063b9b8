# Add to .gitlab-ci.yml. It needs no secret.
# Set the variables STAGELOG_GIT (where stagelog's source is) and LEDGER_URL, and commit founder.key and snapshots/.
stagelog:
  image: rust:1
  before_script:
    - cargo install --locked --git "$STAGELOG_GIT" stagelog
  script:
    - stagelog verify "$LEDGER_URL" --trust founder.key --junit junit/verify.xml
    - stagelog replay --from "$LEDGER_URL" --trust founder.key --allow-commands --accept-no-gpu --junit junit/published.xml
    - stagelog run
    - stagelog snapshot check --junit junit/snapshot.xml
    - git fetch --depth 1 origin "$CI_DEFAULT_BRANCH"
    - git archive FETCH_HEAD snapshots | tar -x -C /tmp
    - stagelog replay --changed-since /tmp/snapshots --allow-empty --junit junit/changed.xml
    - stagelog report "$LEDGER_URL" --trust founder.key --output report.html
  artifacts:
    when: always
    paths: [report.html]
    reports:
      junit: junit/*.xml
