{{- if .Values.queue.enabled }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" | toJson }}
# Once the controller is gone, this removes the scheduling gates and finalizers that nothing else would.
apiVersion: v1
kind: ServiceAccount
metadata: {name: berth-uninstall, namespace: {{ quote .Release.Namespace }}, annotations: {{ $hook }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: berth-uninstall, annotations: {{ $hook }}}
rules:
  - {apiGroups: [""], resources: [namespaces, nodes, pods], verbs: [list, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [admissionchecks, clusterqueues, resourceflavors, topologies, workloads], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: berth-uninstall, annotations: {{ $hook }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-uninstall}
subjects:
  - {kind: ServiceAccount, name: berth-uninstall, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: berth-uninstall, namespace: {{ quote .Release.Namespace }}, annotations: {{ $hook }}}
spec:
  template:
    spec:
      serviceAccountName: berth-uninstall
      restartPolicy: OnFailure
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      containers:
        - {{ include "berth.container" (list . "controller") | indent 10 | trim }}
          args: [let-go]
          securityContext: {{- include "berth.unprivileged" . | nindent 12 }}
{{- end }}
