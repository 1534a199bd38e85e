# model.factory._target_ names your class or function; +model.factory.KEY adds an argument.
source: custom
factory:
  _target_: null
