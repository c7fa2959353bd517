{{- /* Templates, so that an upgrade updates them; kept, so that an uninstall deletes nobody's queues. */}}
{{- range .Files.Get "files/crds.yaml" | splitList "---\n" | compact }}
---
{{ fromYaml . | merge (dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) | toYaml }}
{{- end }}
