# Set the image to your registry's, create the secret that docs/deployment.md describes, then: kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kernelgen.yaml
  - valkey.yaml
images:
  - name: kernelgen
    newTag: 0.2.0
