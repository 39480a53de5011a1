# Opens the HTTP API to pods labelled api-client: "true". It requires a token:
#   kubectl -n cityahead create secret generic api --from-literal=token=$(openssl rand -hex 24)
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service.yaml]
patches:
  - target: {kind: Deployment, name: dashboard}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/2, value: 127.0.0.1}
      - {op: replace, path: /spec/template/spec/containers/0/args/2, value: 0.0.0.0}
  - path: token.yaml
    target: {kind: Deployment, name: dashboard}
