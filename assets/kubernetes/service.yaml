# Any node answers for the whole cluster, and passes a request on to the node that has its VM.
apiVersion: v1
kind: Service
metadata:
  name: torpor
  namespace: torpor-system
spec:
  selector:
    app.kubernetes.io/name: torpor-node
  ports:
    - {name: api, port: 7420, targetPort: api}
    - {name: e2b, port: 7421, targetPort: e2b}
