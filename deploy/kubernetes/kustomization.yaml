apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  # For masters that etcd elects, name elected-masters.yaml in place of this one.
  - master.yaml
  - nodes.yaml
images:
  - name: kvferry
    # Where you have pushed the image.
    newName: kvferry
    newTag: 0.1.0
