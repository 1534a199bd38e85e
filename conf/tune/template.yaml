method: template
