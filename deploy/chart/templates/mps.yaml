{{- $namespace := .Release.Namespace }}
# An agent makes a pod of this while its node has MPS clients. No rollout replaces that pod.
apiVersion: v1
kind: PodTemplate
metadata: {name: berth-mps, namespace: {{ quote $namespace }}}
template:
  metadata:
    labels: {{- include "berth.labels" "mps" | nindent 6 }}
  spec:
    priorityClassName: system-node-critical
    automountServiceAccountToken: false
    # The daemon knows its clients by their process ids.
    hostPID: true
    hostNetwork: true
    imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
    tolerations: [{operator: Exists}]
    containers:
      - name: mps
        image: {{ include "berth.image" . }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        command: [/usr/bin/berth-mps]
        securityContext: {privileged: true}
        volumeMounts:
          - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
          - {name: run, mountPath: /var/run/berth, mountPropagation: HostToContainer}
    volumes:
      - {name: host, hostPath: {path: /}}
      - {name: run, hostPath: {path: /var/run/berth}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: berth-agent, namespace: {{ quote $namespace }}}
rules:
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [berth-mps], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [get, create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: berth-agent, namespace: {{ quote $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-agent}
subjects:
  - {kind: ServiceAccount, name: berth-agent, namespace: {{ quote $namespace }}}
