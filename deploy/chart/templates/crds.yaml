{{- /* Templates, so that an upgrade updates them; kept, so that an uninstall deletes nobody's queues. */}}
{{- if .Values.queue.enabled }}
{{- range .Files.Get "files/crds.yaml" | splitList "---\n" | compact }}
{{- $crd := fromYaml . | merge (dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) }}
{{- if eq $crd.spec.conversion.strategy "Webhook" }}
{{- $service := dict "name" "berth-webhook" "namespace" $.Release.Namespace "path" "/convert" }}
{{- $_ := set $crd.spec.conversion "webhook" (dict "conversionReviewVersions" (list "v1") "clientConfig" (dict "service" $service)) }}
{{- end }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
