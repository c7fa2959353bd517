# shellcheck shell=bash
# Runs deploy/examples on the cluster that kubectl points at, and narrates. It has two a3-ultra nodes.

show() {
  printf '$ %s\n' "$*"
  "$@"
  echo
}

# Prints a condition's field from a job's Workload.
workload_condition() {
  local uid
  uid=$(kubectl get "job/$1" -o 'jsonpath={.metadata.uid}')
  kubectl get workloads -l "kueue.x-k8s.io/job-uid=$uid" -o "jsonpath={.items[*].status.conditions[?(@.type==\"$2\")].$3}"
}

await_end() {
  kubectl wait --for=condition=Complete "job/$1" --timeout=180s >/dev/null && return
  kubectl describe "job/$1" >&2
  kubectl describe pods -l "batch.kubernetes.io/job-name=$1" >&2
  die "job $1 did not complete"
}

# $1 is the node that serves plain limits.
run_examples() {
  local job deadline
  step "Handing the GPUs of $1 to the device plugin; the other node keeps DRA"
  kubectl label --overwrite "node/$1" berth.dev/layout=device-plugin >/dev/null
  kubectl wait "node/$1" --for='jsonpath={.status.allocatable.nvidia\.com/gpu}=8' --timeout=120s >/dev/null
  show kubectl get nodes -L nvidia.com/gpu.product,nvidia.com/gpu.count,berth.dev/layout
  show kubectl get resourceslices

  step "Creating the queues, and submitting three jobs"
  (cd "${root:?}" && show kubectl apply -f deploy/examples)
  deadline=$((SECONDS + 60))
  until [[ $(workload_condition eng QuotaReserved reason) == WaitingForQuota ]]; do
    ((SECONDS < deadline)) || die "job eng was to wait for quota, but: $(workload_condition eng QuotaReserved message)"
    sleep 0.5
  done
  show kubectl get workloads
  echo "eng waits: $(workload_condition eng QuotaReserved message)"

  for job in prod research eng; do
    step "Waiting for $job"
    await_end $job
    echo "$job has run. Its container saw:"
    kubectl logs "job/$job" | sed 's/^/    /'
  done
  echo
  show kubectl get workloads
}
