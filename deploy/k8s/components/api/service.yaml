apiVersion: v1
kind: Service
metadata:
  name: api
  namespace: cityahead
spec:
  selector: {app: dashboard}
  ports:
    - {name: http, port: 8050, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: api
  namespace: cityahead
spec:
  podSelector:
    matchLabels: {role: dashboard}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {api-client: "true"}
      ports: [{port: http}]
