{{/* The labels of a component, which also select its pods. */}}
{{- define "berth.labels" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* The start of a container. Takes the root context and the component. */}}
{{- define "berth.container" -}}
{{- $values := (index . 0).Values }}
{{- $component := index . 1 -}}
name: {{ $component }}
image: {{ printf "%s:%s" $values.image.repository $values.image.tag | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
command: [/usr/bin/berth-{{ $component }}]
resources: {{ toJson (get $values $component).resources }}
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  {{- with $values.logLevel }}
  - {name: RUST_LOG, value: {{ quote . }}}
  {{- end }}
{{- end }}

{{/* A component's ServiceAccount, bound to the ClusterRole of its name. Takes the same. */}}
{{- define "berth.account" -}}
{{- $namespace := (index . 0).Release.Namespace }}
{{- $name := printf "berth-%s" (index . 1) -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ quote $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $namespace }}}
{{- end }}
