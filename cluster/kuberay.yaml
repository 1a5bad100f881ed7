# NEVER RUN: this example follows KubeRay's documentation, and has not been applied to a Kubernetes cluster.
#
# OPRL at paper scale on two nodes with 8 GPUs each. It needs:
# - KubeRay 1.6 or later;
# - an image with Python 3.14 and `pip install '.[vllm]'` of this checkout, in place of REGISTRY/tenfold:TAG;
# - a ReadWriteMany volume claim named tenfold-shared. `tenfold plan` gives its size.
#
#   kubectl apply -f cluster/kuberay.yaml
#
# A retry, or the same file applied again, resumes from the last checkpoint. Deleting a pod saves no checkpoint:
# first create the file /shared/oprl/stop, and wait for the job to end.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tenfold-ray-bootstrap
data:
  ray_bootstrap_config.yaml: "{}"  # without this file in HOME, the head queries cloud metadata addresses
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tenfold-oprl
spec:
  entrypoint: >-
    tenfold experiment=oprl scale=paper logger=offline run_dir=/shared/oprl
    runner.address=auto runner.workers=16 runner.wait_seconds=600
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay submits the job through the dashboard's HTTP API, so the dashboard is on. It requires this token.
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head runs the driver, and no worker
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: ray-head
              image: REGISTRY/tenfold:TAG
              env:
                - {name: HOME, value: /home/tenfold}
                - {name: HF_HOME, value: /shared/huggingface}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: ""}  # or the head reports that statistics are disabled
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: home, mountPath: /home/tenfold}
                - name: bootstrap
                  mountPath: /home/tenfold/ray_bootstrap_config.yaml
                  subPath: ray_bootstrap_config.yaml
          volumes:
            - {name: shared, persistentVolumeClaim: {claimName: tenfold-shared}}
            - {name: home, emptyDir: {}}
            - {name: bootstrap, configMap: {name: tenfold-ray-bootstrap}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: REGISTRY/tenfold:TAG
                env:
                  - {name: HF_HOME, value: /shared/huggingface}
                  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: 8}
                volumeMounts:
                  - {name: shared, mountPath: /shared}
            volumes:
              - {name: shared, persistentVolumeClaim: {claimName: tenfold-shared}}
