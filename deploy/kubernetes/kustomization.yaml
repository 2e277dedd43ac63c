# See docs/install.md to create the required secret and apply these manifests.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [weir.yaml, redis.yaml]
images:
  # Your own build of deploy/Dockerfile: no image is published.
  - {name: weir, newName: registry.example/weir, newTag: dev}
