import Metacode

/-!
The fast worker's watch on Lean's compiler. A candidate's code cannot run before it is compiled, and that holds too for
the nameless definitions that a tactic makes of a term or an option, runs at once, and then forgets.
-/
open Lean

namespace Vouch.Compiler

structure Watch where
  source : String
  /-- Called before any code of the candidate's is compiled or refused. -/
  onCode : BaseIO Unit
  refusal : Option Refusal := none

/-- Set while a command runs that is not the statement's own. -/
initialize watch : IO.Ref (Option Watch) ← IO.mkRef none

/--
Whether `value` is a tactic's options, with every field that could hold code left at its default.
`linarith (config := { splitNe := true })` is such a value, though its type has a field of type `TacticM Unit`.
-/
unsafe def isPlainOptions (roots : Array Name) (value : Expr) : MetaM Bool := do
  let env ← getEnv
  let type ← Meta.whnfD (← Meta.inferType value)
  let some name := type.constName?.filter fun name => isStructure env name && env.isImportedConst name | return false
  let defaults := (getStructureFieldsFlattened env name).filterMap fun field =>
    (getEffectiveDefaultFnForField? env name field).bind env.find? |>.bind (·.value?)
  let rec isPlain (e : Expr) : MetaM Bool := do
    if defaults.any fun given => (given.find? (· == e)).isSome then return true
    unless Metacode.isBuiltFrom roots env (← Meta.inferType e) do return true
    let some (ctor, fields) ← Meta.constructorApp? (← Meta.whnfCore e) | return false
    pure (isStructure env ctor.induct && !roots.contains ctor.induct) <&&> fields.allM isPlain
  isPlain value

unsafe def judge (source : String) (info : ConstantInfo) : CoreM (Option Refusal) := do
  let isRunAtOnce := info.name.hasMacroScopes
  let roots := if isRunAtOnce then Metacode.kinds.push `IO.RealWorld else Metacode.kinds
  unless Metacode.isUnread roots source (← getEnv) info do return none
  unless isRunAtOnce do return Metacode.refusal info.name
  if ← (valuesOf info).anyM fun value => (isPlainOptions roots value).run' then return none
  return some ⟨"metaprogram", s!"a term of type {info.type} would be run"⟩

def isAssumption (info : ConstantInfo) : Bool :=
  info matches .axiomInfo _ && !info.isUnsafe && !standardAxioms.contains info.name

/-- From now on, nothing is compiled under a `watch` until it has been judged. -/
unsafe def install : IO Unit := compileDeclsRef.modify fun compile names options => do
  if let some current ← watch.get then
    let refuse (why : Refusal) : CoreM Unit := do
      watch.set (some { current with refusal := why })
      throwError why.detail
    let constants := (← getEnv).constants
    let used := (reachable names fun name => ((constants.map₂.find? name).map dependencies).getD #[]).filterMap constants.find?
    -- From a false proof, code can cast any value to any type. So what rests on an assumption gets no code to run,
    -- and the file is elaborated again with the kernel on before code may rest on a theorem of its own.
    if let some assumed := used.find? isAssumption then
      if names.any (·.hasMacroScopes) then refuse ⟨"metaprogram", s!"code that rests on {assumed.name} would be run"⟩
      return
    if debug.skipKernelTC.get (← getOptions) && used.any fun info => info matches .thmInfo _ && constants.map₂.contains info.name then
      refuse ⟨"kernel_error", "its code rests on a proof that the kernel has not checked"⟩
    for name in names do
      let info ← getConstInfo name
      -- What gives whichever type its caller picks, as the matcher of every `match` does, runs only within other code.
      if (resultOf info.type).getAppFn.isBVar then continue
      current.onCode
      if let some why ← judge current.source info then refuse why
  compile names options

end Vouch.Compiler
