name: Performance comment

# This may write, so it checks out nothing and runs nothing of the pull request's. GitHub takes the file from the
# default branch. The report is only text, and GitHub's own event says which pull request it belongs to.
on:
  workflow_run:
    workflows: [Performance]
    types: [completed]

permissions: {}

concurrency:
  group: comment-${{ github.event.workflow_run.head_repository.full_name }}-${{ github.event.workflow_run.head_branch }}

jobs:
  comment:
    if: github.event.workflow_run.event == 'pull_request' && github.event.workflow_run.conclusion != 'cancelled'
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      actions: read
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8
        continue-on-error: true # a run that broke early has no report, and the comment must say so
        with:
          name: report
          path: report
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - name: Write the comment, or replace the last one
        shell: bash
        env:
          GH_TOKEN: ${{ github.token }}
          HEAD_SHA: ${{ github.event.workflow_run.head_sha }}
          HEAD_LABEL: ${{ github.event.workflow_run.head_repository.owner.login }}:${{ github.event.workflow_run.head_branch }}
          RUN_URL: ${{ github.event.workflow_run.html_url }}
          MARK: <!-- longwatch -->
        run: |
          {
            printf '%s\nThe output of [the run](%s) of %s:\n\n' "$MARK" "$RUN_URL" "$HEAD_SHA"
            if [ -s report/report.md ]; then
              head -c 64000 report/report.md
            else
              echo "### Longwatch: The run ended without a report"
            fi
          } > comment.md
          # The event lists no pull request of a fork. One that has moved on gets the newer run's comment.
          numbers=$(gh api --method GET "repos/$GITHUB_REPOSITORY/pulls" -f state=open -f head="$HEAD_LABEL" \
            --jq '.[] | select(.head.sha == env.HEAD_SHA) | .number')
          for number in $numbers; do
            ids=$(gh api --paginate "repos/$GITHUB_REPOSITORY/issues/$number/comments" \
              --jq '.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARK))) | .id')
            if [ -n "$ids" ]; then
              gh api --silent --method PATCH "repos/$GITHUB_REPOSITORY/issues/comments/${ids%%$'\n'*}" -F body=@comment.md
            else
              gh api --silent --method POST "repos/$GITHUB_REPOSITORY/issues/$number/comments" -F body=@comment.md
            fi
          done
