# All that Airflow needs in order to run stages in one namespace. It cannot read Secrets, or enter a pod.
# Whoever may create Jobs can mount any Secret of their namespace, so give stages a namespace of their own.
apiVersion: v1
kind: Namespace
metadata:
  name: tensorferry
---
# The pods' identity: the pool's `service_account`. It has no rights in Kubernetes. Grant it your buckets.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tensorferry-worker
  namespace: tensorferry
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tensorferry-pool
  namespace: tensorferry
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [""]
    resources: [secrets, services]  # they are deleted with their Job
    verbs: [create]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tensorferry-pool
  namespace: tensorferry
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: tensorferry-pool
# Whoever Airflow's workers and triggerer are to this cluster. A Google service account is `kind: User`, by its email.
subjects:
  - kind: ServiceAccount
    name: airflow-worker
    namespace: airflow
  - kind: ServiceAccount
    name: airflow-triggerer
    namespace: airflow
