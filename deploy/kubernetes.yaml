# The three roles on Kubernetes, with a job that migrates the schema. Build the Dockerfile, push it where the
# cluster can pull it, put its name in each `image`, and put your own sellers and public_url below. Then:
#
#   kubectl create secret generic adcp-ledger --from-literal=database-url='postgres://...' \
#     --from-literal=ledger-key="$(openssl rand -base64 32)" \
#     --from-literal=api-token="$(openssl rand -hex 24)" --from-literal=seller-token='...'
#   kubectl apply -f kubernetes.yaml
#
# No pod is ready until the job has run. Route public_url to the receiver's Service, and keep the API's private.
apiVersion: v1
kind: ConfigMap
metadata:
  name: adcp-ledger
data:
  adcp-ledger.toml: |
    tenants = ["acme"]

    [database]
    url = { file = "database-url" }
    keys = [{ file = "ledger-key" }]

    [api]
    listen = "0.0.0.0:8420"

    [receiver]
    listen = "0.0.0.0:8421"
    public_url = "https://buyer.example"

    [metrics]
    listen = "0.0.0.0:9420"

    [[principals]]
    id = "buying-agent"
    tenant = "acme"
    role = "buyer"
    token = { file = "api-token" }

    [[sellers]]
    id = "daily-news"
    tenant = "acme"
    url = "https://sales.example/mcp"
    token = { file = "seller-token" }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: adcp-ledger-migrate
spec:
  # Once it is gone, the next `kubectl apply` runs it again, which is safe.
  ttlSecondsAfterFinished: 300
  template:
    metadata:
      labels: {app.kubernetes.io/name: adcp-ledger, app.kubernetes.io/component: migrate}
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: migrate
          image: adcp-ledger:0.2.0
          args: [migrate]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: configuration, mountPath: /etc/adcp-ledger, readOnly: true}
      volumes:
        - name: configuration
          projected:
            sources:
              - configMap: {name: adcp-ledger}
              - secret: {name: adcp-ledger}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: adcp-ledger-api
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: adcp-ledger, app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/name: adcp-ledger, app.kubernetes.io/component: api}
    spec:
      # Long enough for a call to a seller to end, so that a rollout leaves no write in doubt.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: api
          image: adcp-ledger:0.2.0
          args: [serve, --role=api, --log-format=json, --drain-timeout=70]
          ports:
            - {name: http, containerPort: 8420}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5, periodSeconds: 5}
          # The Service stops routing here before the listener closes.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: configuration, mountPath: /etc/adcp-ledger, readOnly: true}
      volumes:
        - name: configuration
          projected:
            sources:
              - configMap: {name: adcp-ledger}
              - secret: {name: adcp-ledger}
---
apiVersion: v1
kind: Service
metadata:
  name: adcp-ledger-api
spec:
  selector: {app.kubernetes.io/name: adcp-ledger, app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 8420, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: adcp-ledger-receiver
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: adcp-ledger, app.kubernetes.io/component: receiver}
  template:
    metadata:
      labels: {app.kubernetes.io/name: adcp-ledger, app.kubernetes.io/component: receiver}
    spec:
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: receiver
          image: adcp-ledger:0.2.0
          args: [serve, --role=receiver, --log-format=json, --drain-timeout=70]
          ports:
            - {name: http, containerPort: 8421}
            - {name: metrics, containerPort: 9420}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5, periodSeconds: 5}
          # The Service stops routing here before the listener closes.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: configuration, mountPath: /etc/adcp-ledger, readOnly: true}
      volumes:
        - name: configuration
          projected:
            sources:
              - configMap: {name: adcp-ledger}
              - secret: {name: adcp-ledger}
---
apiVersion: v1
kind: Service
metadata:
  name: adcp-ledger-receiver
spec:
  selector: {app.kubernetes.io/name: adcp-ledger, app.kubernetes.io/component: receiver}
  ports:
    - {name: http, port: 8421, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: adcp-ledger-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: adcp-ledger, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: adcp-ledger, app.kubernetes.io/component: worker}
    spec:
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: adcp-ledger:0.2.0
          args: [serve, --role=worker, --log-format=json, --drain-timeout=70]
          ports:
            - {name: metrics, containerPort: 9420}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5, periodSeconds: 5}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: configuration, mountPath: /etc/adcp-ledger, readOnly: true}
      volumes:
        - name: configuration
          projected:
            sources:
              - configMap: {name: adcp-ledger}
              - secret: {name: adcp-ledger}
