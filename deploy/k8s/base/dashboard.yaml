# It listens on loopback, unless the component `api` is added: kubectl -n cityahead port-forward deployment/dashboard 8050
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dashboard
  labels: {role: dashboard}
spec:
  selector:
    matchLabels: {app: dashboard}
  template:
    metadata:
      labels: {app: dashboard, role: dashboard}
    spec:
      containers:
        - name: main
          image: cityahead:0.1.0
          args: [dashboard, --host, 127.0.0.1, --port, "8050"]
          ports:
            - {name: http, containerPort: 8050}
          readinessProbe:
            exec:
              command: [python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8050/readyz')"]
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
