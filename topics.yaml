# Every topic that moebus uses. Start-up creates the missing ones, and the embedded log keeps the same retention.
# To change a value, copy this file and name the copy under `topics:` in moebus.yaml.
defaults:
  partitions: 12              # the maximum number of processes per stage
  replication: 1
  retention_hours: 168
  max_message_bytes: 33554432 # 32 MiB: a request of 8 MiB, plus its trace

topics:
  request.received: {}
  job.queued: {}                          # jobs wait here; if you omit it, it gets the settings of request.received
  tier.classified: {retention_hours: 24}
  plan.created: {retention_hours: 24}
  expert.result: {retention_hours: 24}
  judge.done: {retention_hours: 720}      # final results, which replay reads
  ingest: {retention_hours: 2160}         # `moebus rebuild` restores the cache and the graph from this topic
  learn: {retention_hours: 720}           # fact extraction queue, consumed when the models are idle
  direct.done: {partitions: 3}            # the direct path's log
  edge.replies: {partitions: 3, retention_hours: 1}
  dead.letters: {partitions: 3, retention_hours: 720}
  usage: {partitions: 3, retention_hours: 720} # billed model calls, without text
  erasures: {partitions: 1, retention_hours: 87600} # each erased owner and a hash of the end user; no text
