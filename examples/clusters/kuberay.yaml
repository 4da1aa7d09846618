# A RayJob with its learner on an on-demand node, and 1 to 8 engines on spot nodes. Untested on Kubernetes.
# It needs KubeRay 1.6 or later. Set the image, the volume claim and the node selectors, and then:
#
#   kubectl apply -f examples/clusters/kuberay.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: asyncrl
spec:
  entrypoint: >-
    asyncrl train --model Qwen/Qwen2.5-7B-Instruct --engine vllm
    --learners 4 --generators 1 --max-generators 8 --out /shared/run
  backoffLimit: 2 # each retry gets a new cluster, and resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # KubeRay makes a Secret with a token, and gives it to every Ray container
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2 # v1 ignores labels
      idleTimeoutSeconds: 300 # so that nodes outlast a restart from a checkpoint

    # The driver, the buffer and the broadcaster.
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image YOUR-IMAGE # with asyncrl[vllm] and ray[default] installed
              env: &env
                - { name: HF_HOME, value: /shared/huggingface }
              resources:
                limits: { cpu: "4", memory: 16Gi }
              volumeMounts: &mounts
                - { name: shared, mountPath: /shared }
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: { claimName: YOUR-CLAIM } # ReadWriteMany

    workerGroupSpecs:
      # Its maximum is what the learner needs, or the autoscaler could add on-demand nodes for engines too.
      - groupName: learner
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        labels: { ray.io/market-type: on-demand }
        rayStartParams: {}
        template:
          spec:
            nodeSelector: { karpenter.sh/capacity-type: on-demand } # your cluster's label for such nodes
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  limits: { cpu: "32", memory: 256Gi, nvidia.com/gpu: 4 }
                volumeMounts: *mounts
            volumes: *volumes

      - groupName: engines
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        labels: { ray.io/market-type: spot } # which keeps the learner away
        rayStartParams: {}
        template:
          spec:
            nodeSelector: { karpenter.sh/capacity-type: spot }
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  limits: { cpu: "8", memory: 64Gi, nvidia.com/gpu: 1 }
                volumeMounts: *mounts
            volumes: *volumes
