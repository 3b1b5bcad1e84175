# Required: model, blobs, and one of existingSecret and secrets.
# These defaults run Crossdock's own workers. values-vllm.yaml runs vLLM.

# The Hugging Face model that pools serve, unless one names its own.
model: ""
# s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.
blobs: ""

# A Secret with CROSSDOCK_REDIS (the URL), the tenants' keys, and where needed HF_TOKEN and the
# bucket's credentials. Routers get each entry as a variable and as a file in /secrets. Engines
# get only HF_TOKEN.
existingSecret: ""
# The same entries, for the chart to put in a Secret of its own.
secrets: {}

images:
  # Put before crossdock-router, crossdock-worker-cuda and so on. It ends with a slash.
  prefix: ""
  # By default the chart's appVersion.
  tag: ""
  pullSecrets: []

router:
  replicas: 3
  # One process uses one core. The storage is for uploads: twice the job files that arrive at once.
  resources:
    requests: {cpu: 1, memory: 512Mi, ephemeral-storage: 10Gi}
    limits: {memory: 2Gi}
  # After SIGTERM: how long to keep accepting calls, and then how long they may take.
  drainDelaySeconds: 10
  drainTimeoutSeconds: 120
  retention: 30d
  # Uploads are checked here before they go to the blob store. A pod that uses more is evicted.
  spoolSize: 40Gi
  # A kubernetes.io/tls Secret turns TLS on for both ports.
  tlsSecret: ""
  serviceType: ClusterIP
  # For workload identity to the bucket.
  serviceAccountAnnotations: {}
  podAnnotations: {}
  env: []
  nodeSelector: {}
  tolerations: []

# The policy file. The chart adds `version` and the pools below; outside engines go under `pools`.
# The routers' Role covers those that use k8s+http:// or `scale` in this namespace.
policy:
  lanes:
    interactive: {pools: [gpu], ttft_p95: 500ms}
    batch: {pools: [tpu], backfill: [gpu]}
  tenants:
    # A key in a file is rotated without a restart.
    admin: {key_file: /secrets/ADMIN_KEY, admin: true}

# Each is a Deployment behind a headless Service. Set one to null to leave it out.
pools:
  gpu:
    accelerator: gpu
    replicas: 2
  tpu:
    accelerator: tpu
    nodeSelector:
      cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice # or tpu7x
      cloud.google.com/gke-tpu-topology: 1x1 # v6e: 1x1, 2x2, 2x4. TPU7x: 1x1x1, 2x2x1
    autoscale:
      enabled: true

# What a pool has unless it says otherwise.
poolDefaults:
  # crossdock or vllm.
  engine: crossdock
  # Required for vllm, as in vllm/vllm-openai:TAG or vllm/vllm-tpu:TAG.
  image: ""
  model: ""
  # Chips in each pod. Only vllm uses more than one. On GKE, a TPU pod takes its whole topology.
  chips: 1
  replicas: 1
  # Both the engine's batch size and the pool's max_concurrency.
  maxConcurrency: 64
  # Further arguments of the engine, and further keys of the pool in the policy, such as its price.
  # Give vllm --enable-scale-out if its release has that flag, as values-vllm.yaml does.
  args: []
  policy: {}
  env: []
  # Chips are added to the limits.
  resources:
    requests: {cpu: 2, memory: 8Gi}
  # A claim that keeps weights and compiled programs between starts. Several pods need ReadWriteMany.
  cacheClaim: ""
  # Without a claim they are on the node's disk, and the pod requests this much ephemeral storage.
  cacheSize: 30Gi
  # How long a pod may take to become healthy before it is restarted.
  startupSeconds: 1800
  # For vllm: its --shutdown-timeout, the time that running requests get after SIGTERM. With 0, for
  # a release that lacks the flag, SIGTERM is put off for a minute.
  shutdownSeconds: 0
  nodeSelector: {}
  tolerations: []
  # gke, eks (managed node groups) or karpenter (on AWS): pods run on that provider's spot nodes,
  # and their grace period and shutdownSeconds are cut to fit its notice.
  spot: ""
  # An entry of policy.quotas. Autoscaled pools that name the same one take turns with its pods.
  quota: ""
  # The pool follows the work that deadlines still need, and is billed on demand. When this is
  # turned on, Kubernetes sets the Deployment to one pod, until the autoscaler corrects that.
  autoscale:
    enabled: false
    # router, or keda for a ScaledObject, which needs KEDA.
    by: router
    min: 0
    max: 8
    # For keda: how long an unneeded pool stays before it goes to zero.
    cooldownSeconds: 300

# Pods in this namespace may read /scale on the routers' port 9090.
keda:
  namespace: keda

networkPolicy:
  enabled: true
  # Who may call the routers, as NetworkPolicy peers. By default, this namespace.
  clients:
    - podSelector: {}
  # Who may read the routers' metrics on port 9090, and the engines' too, such as Prometheus.
  scrapers: []
