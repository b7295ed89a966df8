# A Kubeflow PyTorchJob whose image has nothing of forkguard's. An init container brings the bundle.
# Build its image from a clone:
#
#   FROM python:3.12
#   COPY . /src
#   RUN pip install /src
#
# The records go with the pod, so read the logs:
#
#   kubectl logs --prefix --tail=-1 -l training.kubeflow.org/job-name=train | forkguard explain -
#
# To use `forkguard report --job train` instead, make `records` a volume that all pods share.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          volumes:
            - {name: forkguard, emptyDir: {}}
            - {name: records, emptyDir: {}}
          initContainers:
            - name: forkguard
              image: YOUR_REGISTRY/forkguard
              command: [forkguard, bundle, /opt/forkguard]
              volumeMounts:
                - {name: forkguard, mountPath: /opt/forkguard}
          containers:
            - name: pytorch
              image: YOUR_REGISTRY/train
              command: [/opt/forkguard/forkguard-run, --out, /mnt/records, python, train.py]
              env:
                - {name: FORKGUARD_STALL_AFTER, value: "600"}
                - {name: FORKGUARD_KILL_ON_STALL, value: "1"}
                - name: FORKGUARD_JOB
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['training.kubeflow.org/job-name']
              volumeMounts:
                - {name: forkguard, mountPath: /opt/forkguard, readOnly: true}
                - {name: records, mountPath: /mnt/records}
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
