# v6e slices of 4x4 on GKE under KubeRay 1.3 or newer, with GKE's TPU webhook for Ray;
# docs/clusters.md says how far this is checked.
#   kubectl create configmap shoal-job --from-file=job.yaml
#   kubectl apply -f kuberay-tpu.yaml
# Replace the image with one that has Shoal's `tpu` extra, and the bucket and MLflow with yours.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shoal-tpu
spec:
  entrypoint: >-
    shoal run /job/job.yaml run_dir=gs://my-bucket/runs/tpu tracking.uri=http://mlflow:5000
    cluster.accelerator=tpu cluster.type=v6e cluster.topology=4x4
    cluster.slices.min=1 cluster.slices.max=2
  # Ray never restarts a driver. KubeRay runs the command again on a new cluster, and that resumes;
  # so never put --fresh into it.
  backoffLimit: 100
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "600"}
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          serviceAccountName: shoal # with access to the bucket
          containers:
            - name: head
              image: my-registry/shoal:latest
              resources:
                limits: {cpu: "4", memory: 32Gi}
              volumeMounts: [{name: job, mountPath: /job}]
          volumes: [{name: job, configMap: {name: shoal-job}}]
    workerGroupSpecs:
      - groupName: v6e
        numOfHosts: 4 # a replica is a whole slice
        replicas: 2
        minReplicas: 1
        maxReplicas: 2
        rayStartParams: {object-store-memory: "2000000000"} # only messages pass through Ray
        template:
          spec:
            serviceAccountName: shoal
            terminationGracePeriodSeconds: 120
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
              cloud.google.com/gke-tpu-topology: 4x4
            containers:
              - name: host
                image: my-registry/shoal:latest
                resources:
                  limits: {cpu: "96", memory: 600Gi, google.com/tpu: 4}
