apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - name: CITYAHEAD_API_TOKEN
              valueFrom:
                secretKeyRef: {name: api, key: token}
