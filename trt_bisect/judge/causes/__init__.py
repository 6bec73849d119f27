"""Find causes of a difference that are no defect: overflow, undefined results and near ties."""
