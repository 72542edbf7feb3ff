# Hosts of 8 H100s under KubeRay 1.3 or newer; docs/clusters.md says how far this is checked.
#   kubectl create configmap shoal-job --from-file=job.yaml
#   kubectl apply -f kuberay-gpu.yaml
# Replace the image with one that has Shoal's `cuda` extra, and the bucket and MLflow with yours.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shoal-gpu
spec:
  entrypoint: >-
    shoal run /job/job.yaml run_dir=s3://my-bucket/runs/gpu tracking.uri=http://mlflow:5000
    cluster.accelerator=gpu cluster.devices_per_host=8 cluster.slices.min=1 cluster.slices.max=4
  # Ray never restarts a driver. KubeRay runs the command again on a new cluster, and that resumes;
  # so never put --fresh into it.
  backoffLimit: 100
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "600"}
  rayClusterSpec:
    enableInTreeAutoscaling: true # it sees the slices that Shoal is waiting for
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          serviceAccountName: shoal # with access to the bucket, and the autoscaler's role
          containers:
            - name: head
              image: my-registry/shoal:latest
              resources:
                limits: {cpu: "4", memory: 32Gi}
              volumeMounts: [{name: job, mountPath: /job}]
          volumes: [{name: job, configMap: {name: shoal-job}}]
    workerGroupSpecs:
      - groupName: h100
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {object-store-memory: "2000000000"} # only messages pass through Ray
        template:
          spec:
            serviceAccountName: shoal
            terminationGracePeriodSeconds: 120
            containers:
              - name: host
                image: my-registry/shoal:latest
                resources:
                  limits: {cpu: "96", memory: 1500Gi, nvidia.com/gpu: 8}
